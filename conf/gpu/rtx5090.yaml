name: rtx5090
memory_mib: 32607
capability: [12, 0]
bandwidth_gbps: 1792
