// lab-disks is the lab's CSI driver: `lab-disks node NAME` on each node, and `lab-disks control KUBECONFIG` once.
package main

import (
	"context"
	"log"
	"os"

	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	runtimelog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"drover.dev/drover/hack/lab/disks"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: lab-disks node NAME | control KUBECONFIG")
	}
	serve := control
	if os.Args[1] == "node" {
		serve = disks.ServeNode
	}
	if err := serve(signals.SetupSignalHandler(), os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func control(ctx context.Context, kubeconfig string) error {
	runtimelog.SetLogger(klog.Background())
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return err
	}
	config.QPS = -1
	return disks.Control(ctx, config)
}
