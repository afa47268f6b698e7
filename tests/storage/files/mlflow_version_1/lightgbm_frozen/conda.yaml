channels:
- conda-forge
dependencies:
- python=3.14.8
- pip
- pip:
  - cloudpickle==3.1.2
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
  - wheels/conformalize-0.1.0-py3-none-any.whl
name: model
