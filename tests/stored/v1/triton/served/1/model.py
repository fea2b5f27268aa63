from trtyolo.deploy.triton_model import TritonPythonModel
