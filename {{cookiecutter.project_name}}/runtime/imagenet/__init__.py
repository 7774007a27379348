"""What the ImageNet workloads share: recipes, crops and pretrained weights. No framework."""
