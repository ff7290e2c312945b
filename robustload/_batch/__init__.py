"""What a batch is made of: collation, and the shapes, dtypes and fields of samples."""
