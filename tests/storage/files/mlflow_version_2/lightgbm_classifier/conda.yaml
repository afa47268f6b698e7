channels:
- conda-forge
dependencies:
- python=3.14.8
- pip
- pip:
  - --find-links /opt/ml/model/wheels
  - cloudpickle==3.1.2
  - hatchling==1.33.0
  - joblib==1.6.0
  - lightgbm==4.7.0
  - mlflow==3.19.0
  - narwhals==2.31.0
  - numba==0.68.1
  - numpy==2.5.5
  - pandas==3.1.2
  - polars==2.2.0
  - pyarrow==26.0.1
  - scikit-learn==1.10.0
  - scipy==1.18.1
  - skops==0.16.0
  - --find-links wheels
  - conformalize==0.2.0+sourcee357e28b65eb3cac
name: model
