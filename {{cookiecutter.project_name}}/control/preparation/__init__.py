"""From the ImageNet tar files to image folders, and from either to TFRecords. No framework."""
