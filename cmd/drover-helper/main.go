//go:debug updatemaxprocs=0

// Command drover-helper is the small program that runc and CRIU start in Drover's name.
package main

import "drover.dev/drover/checkpoint/helper"

func main() { helper.Main() }
