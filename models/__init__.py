"""The zoo: a card for each pairing, and the drafters that are small enough to ship."""
