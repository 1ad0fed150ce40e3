"""What every protocol shares: reading bodies, access control, replies and logs."""
