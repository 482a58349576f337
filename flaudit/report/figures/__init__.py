"""The drawing code. Matplotlib loads with these modules, so call `loading.load_matplotlib` first."""
