method: nvfp4
