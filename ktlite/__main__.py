from ktlite.cli import main

main()
