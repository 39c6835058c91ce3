_target_: shardwright.pipelines.launchers.Slurm
workers: null
options: []           # more words for srun
idle_timeout: 1800    # seconds without progress or processor time
stage_timeout: null
