//go:debug updatemaxprocs=0

// Command drover-tar is the tar that CRIU runs. It knows only CRIU's two commands.
package main

import (
	"log"
	"os"
	"slices"

	"drover.dev/drover/checkpoint/criu/tmpfs"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("Error (drover-tar): ")
	at := slices.Index(os.Args, "--directory") + 1
	if at == 0 || at == len(os.Args) {
		log.Fatal("no --directory")
	}
	var err error
	if os.Args[1] == "--create" {
		err = tmpfs.Pack(os.Stdout, os.Args[at])
	} else {
		err = tmpfs.Unpack(os.Stdin, os.Args[at])
	}
	if err != nil {
		log.Fatal(err)
	}
}
