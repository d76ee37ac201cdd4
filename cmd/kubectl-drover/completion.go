package main

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
)

const (
	// completerName is the program that kubectl runs to complete this plugin's arguments: a link to this one.
	completerName     = "kubectl_complete-drover"
	completionTimeout = 5 * time.Second
)

// addCompletion completes the arguments of root's commands by the words in their usage lines, and their flags by name.
func addCompletion(root *cobra.Command, kube *genericclioptions.ConfigFlags) {
	if filepath.Base(os.Args[0]) == completerName {
		root.SetArgs(append([]string{cobra.ShellCompRequestCmd}, os.Args[1:]...))
	}
	core := corev1.SchemeGroupVersion
	nodes := namesOf(kube, core.WithKind("Node"))
	completers := map[string]cobra.CompletionFunc{
		"POD": namesOf(kube, core.WithKind("Pod")), "NODE": nodes, "MIGRATION": namesOf(kube, v1alpha1.GroupVersion.WithKind("PodMigration")),
	}
	flags := map[string]cobra.CompletionFunc{
		"to": nodes, "node": nodes, "namespace": namesOf(kube, core.WithKind("Namespace")),
		"strategy": cobra.FixedCompletions([]string{"Auto", "Live", "Handoff"}, cobra.ShellCompDirectiveNoFileComp),
	}
	for _, command := range root.Commands() {
		command.ValidArgsFunction = cobra.NoFileCompletions
		if words := strings.Fields(command.Use); len(words) > 1 {
			command.ValidArgsFunction = completers[strings.Trim(words[1], "[(].")]
		}
		for flag, complete := range flags {
			_ = command.RegisterFlagCompletionFunc(flag, complete) // Not every command has every flag.
		}
	}
}

func namesOf(kube *genericclioptions.ConfigFlags, kind schema.GroupVersionKind) cobra.CompletionFunc {
	return func(command *cobra.Command, _ []string, typed string) (names []cobra.Completion, _ cobra.ShellCompDirective) {
		ctx, cancel := context.WithTimeout(command.Context(), completionTimeout)
		defer cancel()
		var list metav1.PartialObjectMetadataList
		list.SetGroupVersionKind(kind)
		c, err := connect(kube)
		if err != nil || c.API.List(ctx, &list, client.InNamespace(c.namespace)) != nil {
			return nil, cobra.ShellCompDirectiveError
		}
		for _, object := range list.Items {
			if strings.HasPrefix(object.Name, typed) {
				names = append(names, object.Name)
			}
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}
