"""An exported folder, read and checked without MNN."""
