// Command operator holds a leader's lease as any controller-runtime program does, on the library's default settings.
// It exits when it loses that.
package main

import (
	"log"

	"github.com/go-logr/logr/funcr"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
)

func main() {
	ctrllog.SetLogger(funcr.New(func(_, line string) { log.Print(line) }, funcr.Options{}))
	operator, err := manager.New(config.GetConfigOrDie(), manager.Options{LeaderElection: true, LeaderElectionID: "operator"})
	if err == nil {
		err = operator.Start(signals.SetupSignalHandler())
	}
	if err != nil {
		log.Fatal(err)
	}
}
