method: fp8
