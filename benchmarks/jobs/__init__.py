"""One file of jobs for each area. All are imported, so each keeps heavy imports inside its jobs."""
