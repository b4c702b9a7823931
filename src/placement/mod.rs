//! Where a rank runs.
