"""What release 0.1.0 (commit dc2e1da) stored and offered. Every later release must honour it.

`make_fixtures.py` made `fixtures/` with that release. If a test here fails, mend the product.
"""
