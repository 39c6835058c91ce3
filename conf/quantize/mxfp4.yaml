method: mxfp4
