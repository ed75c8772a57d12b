# NERSC's GPU nodes: four A100s and 128 hardware threads each. Give slurm.account too.
constraint: gpu
qos: regular
gpus_per_node: 4
tasks_per_node: 4
cpus_per_task: 32
minutes: 240
warning_seconds: 180
