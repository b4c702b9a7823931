//! A launcher's child processes.
