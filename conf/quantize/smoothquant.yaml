method: smoothquant
