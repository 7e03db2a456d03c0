"""The operations of a decoder layer, apart from attention."""
