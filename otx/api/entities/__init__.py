"""Labels, images, datasets, models and results, one module each as in OTX 1.6."""
