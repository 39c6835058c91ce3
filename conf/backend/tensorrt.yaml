name: tensorrt
