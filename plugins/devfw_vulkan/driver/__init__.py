"""Everything that calls Vulkan. Importing a module of this package opens the loader."""
