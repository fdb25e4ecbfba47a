"""What every op shares: the extension, primitives and their rules, argument checks."""
