"""What the Edgewise tools share. Import from the modules; the package itself loads nothing."""
