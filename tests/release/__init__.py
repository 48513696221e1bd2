"""What release 0.1.0 (commit ac538c0) wrote and offered, which later versions must keep."""
