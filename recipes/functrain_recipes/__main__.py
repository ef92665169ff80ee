from functrain_recipes.cli import main

main()
