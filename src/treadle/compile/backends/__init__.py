"""Turn a traced graph into code for one device."""
