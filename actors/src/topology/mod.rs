//! This host's CPUs and devices, and where ranks run.
