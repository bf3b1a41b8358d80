# The job script's Accelerate config. It takes the place of a saved one, whose gpu_ids, use_cpu or FSDP would apply.
distributed_type: "NO"  # the script adds --multi_gpu for several ranks
gpu_ids: all
mixed_precision: "no"  # leaves the choice to --precision
dynamo_config: {dynamo_backend: "NO"}  # the trainer compiles by itself
