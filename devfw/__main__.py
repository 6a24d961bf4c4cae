from devfw.cli import main

main()
