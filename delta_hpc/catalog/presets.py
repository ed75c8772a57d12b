def check_properties(config): pass
