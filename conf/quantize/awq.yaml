method: awq
