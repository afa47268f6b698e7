build_dependencies:
- pip
dependencies:
- -r requirements.txt
python: 3.14.8
