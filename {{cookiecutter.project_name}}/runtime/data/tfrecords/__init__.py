"""TFRecord shards without TensorFlow: the format, an index for random access, and a data set."""
