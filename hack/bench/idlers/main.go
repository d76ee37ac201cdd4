// Command idlers has as many threads as its argument says, all of which wait for ever.
package main

import (
	"log"
	"os"
	"runtime"
	"strconv"
	"time"
)

func main() {
	count, err := strconv.Atoi(os.Args[len(os.Args)-1])
	if err != nil {
		log.Fatal("usage: idlers THREADS")
	}
	for range count {
		go func() {
			runtime.LockOSThread()
			select {}
		}()
	}
	for {
		time.Sleep(time.Hour)
	}
}
