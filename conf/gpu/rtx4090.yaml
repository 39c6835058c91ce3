name: rtx4090
memory_mib: 24564
capability: [8, 9]
bandwidth_gbps: 1008
