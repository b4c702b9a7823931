//! Spans and phase records, and their way to rank 0.
