# Small enough for any cluster. Raise tasks_per_node to the cores of a node, or set gpus_per_node.
gpus_per_node: 0
tasks_per_node: 2
cpus_per_task: 1
minutes: 240
warning_seconds: 180
