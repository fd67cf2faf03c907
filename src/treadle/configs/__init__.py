"""`treadle train`: runs from YAML files. Nothing else imports what a config names."""
