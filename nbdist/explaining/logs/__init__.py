"""What torch, NCCL, gloo and launchers print when a job fails."""
