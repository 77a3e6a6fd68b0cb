"""Browser tabs that train one model, through a back end in Starlette. Run `python -m fedkeel.examples.browser`."""
