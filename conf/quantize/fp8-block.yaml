method: fp8-block
