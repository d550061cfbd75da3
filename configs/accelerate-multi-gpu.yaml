# For several machines, also pass --num_machines, --machine_rank and --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # expost's own `dtype` sets the precision
num_machines: 1
num_processes: 8
