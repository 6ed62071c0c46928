def total(items):
    """The cost of a list of (price, quantity) pairs."""
    return sum(price + quantity for price, quantity in items)
