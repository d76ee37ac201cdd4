package main

import (
	"errors"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/printers"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/cli"
)

// output is kubectl's --output. With it, only the result goes to standard output.
type output struct {
	flags *genericclioptions.PrintFlags
	// printer is nil unless a format is asked for.
	printer printers.ResourcePrinter
}

func addOutput(command *cobra.Command) *output {
	o := &output{flags: genericclioptions.NewPrintFlags("")}
	o.flags.AddFlags(command)
	command.PreRunE = func(*cobra.Command, []string) (err error) {
		if *o.flags.OutputFormat == "" && *o.flags.TemplatePrinterFlags.TemplateArgument == "" {
			return nil
		} else if o.printer, err = o.flags.ToPrinter(); err != nil {
			return cli.BadInputf("--output: %w", err)
		}
		return nil
	}
	return o
}

// following runs a command that reports as it goes, and then prints the resources that it has seen: one as itself, others as a List.
func (o *output) following(api client.Client, run func(*cli.Progress) error) error {
	to := os.Stdout
	if o.printer != nil {
		to = os.Stderr
	}
	progress := &cli.Progress{Out: to}
	progress.Width, progress.Height, _ = term.GetSize(int(to.Fd())) // 0 unless it is a terminal.
	err := run(progress)
	switch {
	case o.printer == nil || progress.Seen == nil:
		return err
	case len(progress.Seen) == 1:
		return errors.Join(err, o.printObject(api, progress.Seen[0]))
	}
	return errors.Join(err, o.printList(api, progress.Seen))
}

func (o *output) printObject(api client.Client, object client.Object) error {
	return printers.NewTypeSetter(api.Scheme()).ToPrinter(o.printer).PrintObj(object, os.Stdout)
}

func (o *output) printList(api client.Client, objects []client.Object) error {
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("List"))
	for _, object := range objects {
		var item unstructured.Unstructured
		if err := api.Scheme().Convert(object, &item, nil); err != nil {
			return err
		}
		list.Items = append(list.Items, item)
	}
	return o.printer.PrintObj(list, os.Stdout)
}

// printReport prints a result that is no resource, as text unless a format is asked for.
func printReport[Report any](o *output, kind string, report *Report, text func(io.Writer) error) error {
	if o.printer == nil {
		return text(os.Stdout)
	}
	object := &unstructured.Unstructured{}
	encoded, err := json.Marshal(report)
	if err := errors.Join(err, json.Unmarshal(encoded, &object.Object)); err != nil {
		return err
	}
	object.SetGroupVersionKind(v1alpha1.GroupVersion.WithKind(kind))
	return o.printer.PrintObj(object, os.Stdout)
}
