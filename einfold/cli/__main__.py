from einfold.cli import main

main()
