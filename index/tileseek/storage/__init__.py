"""Access to files on local disks, HTTP servers and S3."""
