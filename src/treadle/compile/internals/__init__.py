"""The private names of Dynamo and Inductor. Check this package against each new torch."""
